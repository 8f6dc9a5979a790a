"""Names for values whose exact type only their owner knows."""

from typing import Any, TypeAlias

# Arrays nested in tuples and dicts, such as an agent's state or carry.
PyTree: TypeAlias = Any
# The parameters of a network, or their gradients.
Params: TypeAlias = Any
# A NumPy array on the host, or a JAX array on a device.
Array: TypeAlias = Any
# A value that was read from a JSON file, or will be written to one.
Json: TypeAlias = Any
# The values of config keys, by their dotted names.
Settings: TypeAlias = dict[str, Any]
