"""The `reinforcement` task: PPO with V-trace, on what players' games and the studio's actors play.

`task.py` is the `Task`, and `loader.py` its loop of rounds. In each round, `rollouts.py` joins samples into runs of
steps, `rewards.py` screens and scales their rewards, `behaviour.py` works out how likely each action was when it was
played, and `ppo.py` learns. `actors.py` runs the processes that practise, `practice.py` is what runs in each, and
`league.py` keeps and rates the past versions that they play against.
"""
