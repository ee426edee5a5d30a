"""Each of fusemlp's layers and outputs, written as a JAX user would."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import nn
from jax.scipy import stats

import fusemlp as fm

ACTIVATIONS = {
    "gelu_tanh": functools.partial(nn.gelu, approximate=True),
    "abs": jnp.abs,
    "sin": jnp.sin,
    "gelu": functools.partial(nn.gelu, approximate=False),
}


def activation_named(name: str) -> Callable[[Any], Any]:
    return ACTIVATIONS.get(name) or getattr(nn, name)


def _rounded_product(a: Any, b: Any) -> Any:
    a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return jnp.matmul(a, b, preferred_element_type=jnp.float32)


# x @ weight with bfloat16 factors and float32 sums. JAX's own derivative would multiply by the
# float32 gradient, so the two backward products are spelled out.
bfloat16_product = jax.custom_vjp(_rounded_product)
bfloat16_product.defvjp(
    lambda x, weight: (_rounded_product(x, weight), (x, weight)),
    lambda saved, g: (_rounded_product(g, saved[1].T), _rounded_product(saved[0].T, g)),
)


def affine(p: Any, name: str, x: Any, product: Any = operator.matmul) -> Any:
    z = product(x, p[f"{name}.weight"])
    return z + p[f"{name}.bias"] if f"{name}.bias" in p else z


def batch_norm(layer: fm.BatchNorm, name: str, x: Any, running: dict[str, Any]) -> Any:
    """Standardises the columns, and puts the layer's next statistics in `running`."""
    mean = x.mean(axis=0)
    variance = (x * x).mean(axis=0) - mean * mean  # in one pass, as Flax does
    for key, value in (("mean", mean), ("variance", variance * len(x) / (len(x) - 1))):
        running[f"{name}.{key}"] += layer.momentum * (value - running[f"{name}.{key}"])
    return (x - mean) * jax.lax.rsqrt(variance + layer.epsilon)


def forward(
    layers: Any,
    p: Any,
    prefix: str,
    x: Any,
    step: Any,
    product: Any = operator.matmul,
    running: Any = None,
) -> Any:
    inner = functools.partial(forward, step=step, product=product, running=running)
    for index, layer in enumerate(layers):
        name = f"{prefix}.{index}"
        match layer:
            case fm.Dense(activation="prelu"):
                z = affine(p, name, x, product)
                x = jnp.where(z > 0, z, p[f"{name}.slope"] * z)
            case fm.Dense(activation=kind):
                x = activation_named(kind)(affine(p, name, x, product))
            case fm.Maxout():
                x = functools.reduce(
                    jnp.maximum, jnp.split(affine(p, name, x, product), layer.pieces, 1)
                )
            case fm.Dropout(rate=rate):
                key = jax.random.fold_in(jax.random.key(index), step.astype(jnp.uint32))
                x = jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)
            case fm.LayerNorm():
                x = nn.standardize(x) * p[f"{name}.gain"] + p[f"{name}.shift"]
            case fm.RMSNorm():
                epsilon = layer.epsilon or jnp.finfo(x.dtype).eps
                x *= jax.lax.rsqrt((x * x).mean(axis=1, keepdims=True) + epsilon)
                x *= p[f"{name}.gain"]
            case fm.BatchNorm():
                x = batch_norm(layer, name, x, running) * p[f"{name}.gain"] + p[f"{name}.shift"]
            case fm.Activation(activation=kind):
                x = activation_named(kind)(x)
            case fm.Gated(activation=kind):
                gate, value = jnp.split(affine(p, name, x, product), 2, axis=1)
                x = activation_named(kind)(gate) * value
            case fm.Residual(shortcut="linear"):
                x = affine(p, f"{name}.shortcut.0", x, product) + inner(layer.layers, p, name, x)
            case fm.Residual():
                x = x + inner(layer.layers, p, name, x)
            case fm.Concat():
                x = jnp.hstack([x, inner(layer.layers, p, name, x)])
            case fm.Scale():
                x = x * p[f"{name}.scale"]
            case fm.CategoryEmbedding(counts=counts):
                codes = x[:, -len(counts) :].astype(jnp.int32)
                vectors = [p[f"{name}.table{i}"][codes[:, i]] for i in range(len(counts))]
                x = jnp.hstack([x[:, : -len(counts)], *vectors])
            case fm.PeriodicEmbedding() | fm.PiecewiseEmbedding():
                angles = x[:, : layer.columns, None] * p[f"{name}.rate"] + p[f"{name}.offset"]
                features = jnp.sin(angles)
                if isinstance(layer, fm.PiecewiseEmbedding):
                    features = jax.lax.stop_gradient(nn.hard_tanh(angles))
                maps = p[f"{name}.map"].reshape(layer.columns, layer.size, -1)
                x = jnp.hstack([x, jnp.einsum("rck,csk->rcs", features, maps).reshape(len(x), -1)])
            case fm.GridEmbedding(columns=count):
                values = 0
                for grid, pieces in enumerate(layer.pieces):
                    points = p[f"{name}.grid{grid}.weight"].T.reshape(count, pieces + 1, -1)
                    way = (nn.hard_tanh(x[:, :count, None]) + 1) * pieces / 2
                    hats = nn.relu(1 - abs(way - jnp.arange(pieces + 1)))
                    values += jnp.einsum("rck,cks->rcs", hats, points).reshape(len(x), -1)
                x = jnp.hstack([x, values])
    return x


def costs(output: Any, z: Any, y: Any) -> Any:
    """Terms whose sum, over the rows, is the mean cost."""
    match output:
        case Mapping():
            ends = list(itertools.accumulate(head.width for head in output.values()))
            parts = zip(output, jnp.split(z, ends[:-1], axis=1), strict=True)
            return sum(costs(output[name], part, y[name]).sum(axis=1) for name, part in parts)
        case fm.Bounded(activation=kind):
            return (activation_named(kind)(z) - y) ** 2 / 2
        case fm.Categorical(classes=classes, label_smoothing=smoothing):
            wanted = nn.one_hot(y, classes) * (1 - smoothing) + smoothing / classes
            return -wanted * nn.log_softmax(z)
        case fm.Bernoulli():
            return nn.softplus((1 - 2 * y) * z)
        case fm.Gaussian(learn_scale=True):
            mean, raw = jnp.split(z, 2, axis=1)
            return -stats.norm.logpdf(y, mean, output.min_scale + nn.softplus(raw))
        case fm.Gaussian():
            return (z - y) ** 2 / 2
        case fm.Mixture(components=count):
            mean, raw = (x.reshape(len(z), count, -1) for x in jnp.split(z[:, count:], 2, axis=1))
            parts = stats.norm.logpdf(y[:, None], mean, output.min_scale + nn.softplus(raw))
            return -nn.logsumexp(nn.log_softmax(z[:, :count]) + parts.sum(axis=2), axis=1)
        case fm.Poisson():
            return jnp.exp(z) - y * z + jax.lax.lgamma(y + 1)
        case fm.Tweedie(power=power):
            low, high = 1 - power, 2 - power
            return y**high / (low * high) - y * jnp.exp(low * z) / low + jnp.exp(high * z) / high
        case fm.Laplace():
            return abs(z - y)
        case fm.Huber(delta=delta):
            return jnp.where(abs(z - y) < delta, (z - y) ** 2 / 2, delta * (abs(z - y) - delta / 2))
    errors = y - jnp.hstack([z[:, :1], nn.softplus(z[:, 1:])]).cumsum(axis=1)
    return errors * (jnp.array(output.levels) - (errors < 0))


def loss_of(net: fm.MLP) -> Callable[..., Any]:
    def loss(p: Any, x: Any, y: Any, step: Any) -> Any:
        z = affine(p, "output", forward(net.hidden, p, "hidden", x, step))
        return costs(net.output, z, y).sum() / len(x)

    return loss


def model_of(net: fm.MLP, bfloat16: bool) -> tuple[Callable[..., Any], Any, Any]:
    """Returns a loss that also updates running statistics, the parameters, and the statistics."""
    product = bfloat16_product if bfloat16 else operator.matmul

    def loss(p: Any, x: Any, y: Any, step: Any, running: Any) -> Any:
        running = dict(running)
        z = affine(
            p, "output", forward(net.hidden, p, "hidden", x, step, product, running), product
        )
        return costs(net.output, z, y).sum() / len(x), running

    parameters = dict(net.parameters)
    names = [x for x in parameters if x.endswith((".mean", ".variance"))]
    return loss, parameters, {x: parameters.pop(x) for x in names}
