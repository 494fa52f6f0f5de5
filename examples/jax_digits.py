"""Train a linear classifier on scikit-learn's digits with JAX: python examples/jax_digits.py"""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score
from sklearn.model_selection import train_test_split

import steplog as sl

EPOCHS, BATCH, LEARNING_RATE = 5, 64, 0.5


def forward(params, images):
    return images @ params["weight"] + params["bias"]


def mean_loss(params, images, labels):
    scores = jax.nn.log_softmax(forward(params, images))
    return -jnp.take_along_axis(scores, labels[:, None], axis=1).mean()


@jax.jit
def train_step(params, images, labels):
    """A traced value cannot be logged, so this returns its metrics."""
    loss, grads = jax.value_and_grad(mean_loss)(params, images, labels)
    params = jax.tree.map(lambda param, grad: param - LEARNING_RATE * grad, params, grads)
    return params, loss, jnp.linalg.norm(grads["weight"])


@jax.jit
def accuracy(params, images, labels):
    return (forward(params, images).argmax(axis=1) == labels).mean()


def batches(images, labels):
    for start in range(0, len(labels), BATCH):
        yield images[start : start + BATCH], labels[start : start + BATCH]


def main():
    pixels, digits = load_digits(return_X_y=True)
    train_x, val_x, train_y, val_y = train_test_split(pixels / 16, digits, random_state=0)
    params = {"weight": jnp.zeros((64, 10)), "bias": jnp.zeros(10)}

    with sl.Run(config={"lr": LEARNING_RATE, "batch": BATCH}, log_every=10) as run:
        for _ in range(EPOCHS):
            for images, labels in batches(train_x, train_y):
                params, loss, grad_norm = train_step(params, images, labels)
                sl.log_averaged("train/loss", loss, weight=len(labels))  # No float(), so no wait.
                sl.log_max("train/grad_norm", grad_norm)
                run.step()
            with sl.group("val") as val:
                for images, labels in batches(val_x, val_y):  # The last batch is short.
                    score = accuracy(params, images, labels)
                    sl.log_averaged("accuracy", score, weight=len(labels))

        expected = accuracy_score(val_y, np.argmax(forward(params, val_x), axis=1))
        sl.log(f"accuracy {val.compute()['accuracy']:.4f}, scikit-learn's {expected:.4f}")


if __name__ == "__main__":
    main()
