import hashlib

import jax
import jax.numpy as jnp
import numpy as np

a = jax.random.normal(jax.random.key(0), (256, 256))
results = [
    jax.jit(lambda a: jax.nn.softmax(a @ a).sum(0))(a),
    jnp.sort(a[0]),
    jax.grad(lambda a: jnp.tanh(a @ a).sum())(a),
]
print(hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in results)).hexdigest())
