"""TensorFlow's functions and Keras's models, as they are. `tox -e tensorflow` runs these."""

import numpy as np
import pytest

from hlocheck import difftest

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")
jax = pytest.importorskip("jax")

X = np.random.default_rng(0).standard_normal((4, 8, 8, 3)).astype(np.float32)


def convnet(epsilon=1e-3):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            layers.Conv2D(4, 3, activation="relu"),
            layers.BatchNormalization(),
            layers.MaxPool2D(),
            layers.Flatten(),
            layers.LayerNormalization(epsilon=epsilon, name="second_norm"),
            layers.Dropout(0.5),
            layers.Dense(5, activation="softmax"),
        ]
    )


@pytest.mark.parametrize("backend", [None, "xla"])
def test_a_keras_model(backend):
    verdict = difftest.check(convnet(), X, backend=backend)
    assert verdict, verdict
    assert verdict.backend == (backend or "tensorflow")


def test_variables_are_taken_in_the_order_of_their_use_and_left_unchanged():
    first, second, count = (tf.Variable(x) for x in (X[0], X[1], 0.0))
    table = tf.constant(X[2] * 2)

    @tf.function
    def step(x, axis, *, scale):
        count.assign_add(1.0)
        y = (x * second - table) * first * scale + count
        if tf.reduce_sum(y * y) > 0:
            y = tf.tanh(y)
        return {"y": y, "sums": [tf.reduce_sum(y, axis)]}

    verdict = difftest.check(step, tf.constant(X), tf.constant(1), kwargs={"scale": 0.5})
    assert verdict, verdict
    assert {x.name for x in verdict.outputs} == {"result['y']", "result['sums'][0]"}
    assert count.numpy() == 0


def test_what_cannot_be_exported_is_named():
    random = difftest.check(convnet(), X, kwargs={"training": True})
    text = difftest.check(lambda x: tf.strings.length(tf.as_string(x)), tf.constant(X))
    assert {random.verdict, text.verdict} == {"unsupported"}
    assert "draws random numbers" in random.message
    assert "AsString" in text.message


def test_a_wrong_layer_is_named():
    verdict = difftest.compare(convnet(epsilon=1e-5), convnet(), X)
    assert verdict.verdict == "fail"
    assert "second_norm" in verdict.source


@pytest.mark.parametrize(("share", "expected"), [(2, "pass"), (2.01, "fail")])
def test_a_gradient_rule_against_jax(share, expected):
    @tf.custom_gradient
    def square(x):
        return x * x, lambda g: share * x * g

    verdict = difftest.compare(square, jax.jit(jax.numpy.square), tf.constant(X), grad=True)
    assert verdict.verdict == expected, verdict


def test_numerics_names_the_users_line():
    report = difftest.numerics(lambda x: tf.math.log(x), tf.constant(X))
    assert __file__ in str(report)
