"""The engine's mathematics in plain NumPy and float64: slow, short and easy to check.

`Network(net)` copies a model's parameters, and predicts, differentiates and trains as it does.
"""

from .activations import ACTIVATIONS
from .costs import COSTS
from .integers import product_in_16_bits, quantized_product
from .network import Network
from .optimizers import RULES

__all__ = ["ACTIVATIONS", "COSTS", "RULES", "Network", "product_in_16_bits", "quantized_product"]
