"""Keeps JAX's collectives on loopback. They would listen on the address of the host's name."""

import functools

from jaxlib import _jax

_jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
