from tests.support.processes import cli_json


def test_the_bot_learns_to_win_more_than_the_players():
    result = cli_json("demo", "--seconds", 170)
    assert result["score_first"] < 0.2
    assert result["score_last"] > 0.8 > result["score_players"] > 0.6
    assert result["releases"] >= 3
    assert result["clients_on_latest"] == result["clients"] == 4
