"""The parts of Opacus that we use. It takes seconds to import, so import this only where it is needed."""

import logging

from fedwitness.overrides import overridden

# Opacus calls logging.basicConfig as it loads. That does nothing while the root logger has a handler.
with overridden(logging.root, handlers=[logging.NullHandler()]):
    from opacus.accountants.analysis.rdp import compute_rdp
    from opacus.optimizers import DPOptimizer
    from opacus.validators import ModuleValidator

__all__ = ["DPOptimizer", "ModuleValidator", "compute_rdp"]
