"""Self-play in PettingZoo's Connect Four: half the games against the newest version, and half against past ones."""

import functools

import pettingzoo

from peerloom.node.gym import record


def new_game():
    return pettingzoo.make("aec", "classic/connect_four-v3")


@functools.cache
def recorded_game(node):
    return record(new_game(), node)


def practise(node, seed):
    env, bot = recorded_game(node), node.model("bot")
    seats = dict.fromkeys(env.possible_agents, bot)
    env.player = {}
    if seed % 2:
        seat, rival = env.possible_agents[seed // 2 % 2], node.past_version()
        seats[seat], env.player = rival, {seat: rival.name}
    env.reset(seed=seed)
    for agent in env.agent_iter():
        observation, _, terminated, truncated, _ = env.last()
        if terminated or truncated:
            break
        env.step(seats[agent].act(**env.model_inputs(agent, observation))["action"])
