"""What an app can ask of either wrapper, beside the hooks of its API."""

from typing import Any

from fedwitness.wrappers.witness import Witness


class Wrapper:
    """Passes for the wrapped `strategy`, and holds its run folder."""

    _witness: Witness

    def __getattr__(self, name: str) -> Any:
        """Give the wrapped strategy's own methods and attributes."""
        return getattr(object.__getattribute__(self, "strategy"), name)

    def close(self) -> None:
        """Let go of the run folder. `WitnessStrategy.start` does so when it ends."""
        self._witness.close()
