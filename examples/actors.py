"""Q-learning on a slippery corridor, with actors in processes of their own. Needs only NumPy.

    python examples/actors.py --actors 4

The learner opens the run, and each actor attaches to it under a name of its own.
"""

import argparse
import multiprocessing as mp
import shlex

import numpy as np

import steplog as sl

CELLS, SLIP, DISCOUNT, LEARNING_RATE, LONGEST = 8, 0.1, 0.95, 0.2, 100


def play(q, rng, epsilon):
    """Return one episode's moves. Each costs 1, and the last cell ends it."""
    cell, moves = 0, []
    while cell < CELLS - 1 and len(moves) < LONGEST:
        action = rng.integers(2) if rng.random() < epsilon else q[cell].argmax()
        goes_right = action != (rng.random() < SLIP)
        moves.append((cell, action, cell := max(cell + (1 if goes_right else -1), 0)))
    return moves


def act(folder, index, episodes, table, inbox):
    q, rng = np.frombuffer(table).reshape(CELLS, 2), np.random.default_rng(index)
    with sl.attach(folder, f"actor/{index}") as run:
        for episode in range(episodes):
            epsilon = max(0.05, 1 - 2 * episode / episodes)
            moves = play(q, rng, epsilon)
            inbox.put(moves)
            sl.log_averaged("return", -len(moves))  # Stored as actor/<index>/return.
            sl.log_last("epsilon", epsilon)
            run.step()  # This actor's own counter: one step for each episode.


def learn(q, moves):
    for cell, action, after in reversed(moves):
        error = -1 + DISCOUNT * q[after].max() - q[cell, action]
        q[cell, action] += LEARNING_RATE * error
        sl.log_averaged("train/td_error", abs(error))
    sl.log_summed("train/moves", len(moves), reset=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--actors", type=int, default=4)
    parser.add_argument("--episodes", type=int, default=200, help="for each actor")
    args = parser.parse_args()

    table, inbox = mp.RawArray("d", CELLS * 2), mp.Queue(args.actors)
    q = np.frombuffer(table).reshape(CELLS, 2)
    with sl.Run(name="corridor", config=args, log_every=10) as run:
        jobs = [(run.model_dir, i, args.episodes, table, inbox) for i in range(args.actors)]
        actors = [mp.Process(target=act, args=job, daemon=True) for job in jobs]
        for actor in actors:
            actor.start()
        for _ in range(args.actors * args.episodes):
            learn(q, inbox.get(timeout=60))
            run.step()
        for actor in actors:
            actor.join()

    # An evaluation job needs no name: its values stand at the learner's last step.
    with sl.attach(run.model_dir) as evaluation:
        rng = np.random.default_rng(args.actors)
        evaluation.write({"test/return": -np.mean([len(play(q, rng, 0)) for _ in range(500)])})

    print(sl.open_run(run.model_dir))
    print(f"\nTo see its charts, run: steplog view {shlex.quote(str(run.model_dir))}")


if __name__ == "__main__":
    main()
