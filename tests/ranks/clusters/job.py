"""One training job, which the tests run unchanged under each launcher."""

import sys

import steplog as sl


def train(folder):
    rank, size = sl.get_rank(), sl.get_world_size()
    with sl.Run(folder, loggers=[], timeout=60) as run:
        for step in (1, 2, 3):
            sl.log_averaged("loss", step * rank, weight=rank + 1)
            sl.log_summed("tokens", rank + 1, reset=False)
            run.step()
        with sl.group("val") as val:
            for index in sl.ShardSampler(range(7)):
                sl.log_averaged("index", index)
        seen = val.compute()["index"], run.compute()["tokens"]
    print(f"rank {rank} of {size} saw {seen}\n", end="", flush=True)


if __name__ == "__main__":
    sl.initialize_distributed_training()
    train(sys.argv[1])
