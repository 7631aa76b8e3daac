"""DataLens's only code that reads the private images. Nothing leaves it but votes.

A teacher is a kernel discriminator, which needs no training. It pairs each of its images with a fake of the
same class, and scores an image x of that class by

    D(x) = sum of likeness(x, real) <x, real>  -  sum of likeness(x, fake) <x, fake>

over those pairs, with all images measured from the fakes' mean. The likeness is a power of the share of gates
that two images open or close alike. So D's gradient pulls x towards real images that are like it, and pushes
it from fakes that are.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from fedwitness.privacy.synthesis.datalens.recipe import DataLensRecipe
from fedwitness.privacy.synthesis.variation import IMAGES_AT_ONCE
from fedwitness.privacy.topagg import Votes, compress
from fedwitness.randomness import uniform_noise

CLIP = 1e-5  # of each pixel's gradient: the paper's, and so small that nearly every sign is certain


class Teachers:
    """A discriminator for each row of `images` and `labels`.

    Its votes depend on that shard, the public fakes and its own coins.
    """

    def __init__(self, images: Tensor, labels: Tensor, recipe: DataLensRecipe) -> None:
        self.count, self.shape, self.device = len(images), tuple(images.shape[2:]), images.device
        self.top_k = max(1, round(recipe.top_k_share * math.prod(self.shape)))
        self._images, self._labels, self._recipe = images.flatten(2), labels, recipe

    def votes(self, label: int, rivals: Tensor, fakes: Tensor) -> Iterator[Votes]:
        """For each of `fakes`, (teachers, top_k) signs: how each teacher would change it to find it real.

        `rivals` has a fake for each place in a shard. All are of the class `label`, with pixels in [0, 1].
        A teacher that has no image of that class tosses coins.
        """
        held = self._labels == label  # (teachers, places)
        rivals, fakes = ((255 * each.flatten(1)).round() for each in (rivals, fakes))
        mean = rivals.mean(0).round()
        reals, rivals, fakes = (each.float().sub_(mean) for each in (self._images[held], rivals, fakes))
        # Gates lie along the directions in which the fakes vary, so they are public.
        mixing = 2 * (uniform_noise([self._recipe.teacher_width, len(rivals)]) < 0.5).to(rivals) - 1
        gates = mixing @ rivals
        real_gates, rival_gates = _opened(gates, reals), _opened(gates, rivals)
        rows, firsts = torch.arange(len(reals), device=reals.device), held.sum(1).cumsum(0) - held.sum(1)
        for own in _opened(gates, fakes):
            likeness = self._likeness(own, real_gates)
            gradients = embedding_bag(rows, reals, firsts, mode="sum", per_sample_weights=likeness)
            gradients.addmm_(held * self._likeness(own, rival_gates), rivals, alpha=-1)
            yield compress(gradients, self.top_k, CLIP)

    def _likeness(self, own: Tensor, others: Tensor) -> Tensor:
        # By a table, since a power's last bit can depend on its place in a tensor.
        shares = torch.linspace(0, 1, len(own) + 1, device=own.device)
        return (shares**self._recipe.locality)[(own == others).sum(1)]


def _opened(gates: Tensor, images: Tensor) -> Tensor:
    """Which gates each image opens.

    These are whole numbers, which float64 multiplies exactly. Rounding could depend on the number of rows,
    and so let one teacher's label reach another's gates.
    """
    gates = gates.double().T
    return torch.cat([part.double() @ gates > 0 for part in images.split(IMAGES_AT_ONCE)])
