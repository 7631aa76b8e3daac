"""Both sides of one secure sum, as in Bonawitz et al. (2017), on Flower's key agreement and secret sharing.

A term has two masks. Those that a site agrees with each peer cancel in the sum. Its own comes off only when
a majority vouches that the term is in the sum. A site shares both secrets, in case it drops out.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Self

from pydantic import Field

from fedwitness.flower import _internals as flower
from fedwitness.secure.masks import Blocks, add_masks
from fedwitness.secure.messages import Keys, Refusal, Roll, Wire

SEED_BYTES = 32
OUT_OF_TURN = "the site was asked for a step of a secure sum twice, or out of turn"


class Party(Wire):
    """One site's part in one sum. It takes each step once: `share`, `mask`, `reveal`, or raises Refusal."""

    public: Keys
    masking: bytes  # the private keys
    sealing: bytes
    seed: bytes
    steps_taken: int = 0
    roll: Roll | None = None
    seals: dict[int, bytes] = Field(default_factory=dict)  # the key that it has agreed with each seat
    # Its shares of each seat's seed and masking key.
    held: dict[int, tuple[bytes, bytes]] = Field(default_factory=dict)

    @classmethod
    def fresh(cls) -> Self:
        private, public = zip(flower.generate_key_pairs(), flower.generate_key_pairs(), strict=True)
        masking, sealing = map(flower.private_key_to_bytes, private)
        keys = Keys(**dict(zip(Keys.model_fields, map(flower.public_key_to_bytes, public), strict=True)))
        return cls(public=keys, masking=masking, sealing=sealing, seed=os.urandom(SEED_BYTES))

    def share(self, roll: Roll, min_sites: int) -> dict[int, bytes]:
        """Split both secrets, and encrypt each other seat's shares for it."""
        self._take_step(1)
        count, keys = len(roll.keys), {key for each in roll.keys for key in (each.masking, each.sealing)}
        if len(keys) != 2 * count or self.public not in roll.keys:
            raise Refusal("the keys of the secure sum repeat, or lack this site's")
        if not min_sites <= roll.threshold <= count:
            raise Refusal(f"this site takes part only in sums of at least {min_sites} sites")
        # With less, one half could be asked for a site's seed and the other half for its key.
        if 2 * roll.threshold <= count:
            raise Refusal("a minority of the sites could take the masks off this secure sum")
        self.roll = roll
        seed, key = (flower.create_shares(s, roll.threshold, count) for s in (self.seed, self.masking))
        shares, own = dict(enumerate(zip(seed, key, strict=True))), self._seat
        self.held = {own: shares.pop(own)}
        return {
            seat: flower.encrypt(self._seal(seat), flower.share_keys_plaintext_concat(own, seat, *pair))
            for seat, pair in shares.items()
        }

    def mask(self, sealed: Mapping[int, bytes], term: Blocks) -> None:
        """Keep the shares of these peers, and mask the `term` against them, in place."""
        self._take_step(2)
        own, roll = self._seat, self._roll
        self._require_enough({*sealed, own})
        for seat, token in sealed.items():
            try:
                plain = flower.decrypt(self._seal(seat), token)
            except Exception as error:  # Fernet's, or that of a seat that does not exist
                raise Refusal(f"the shares from seat {seat} of the secure sum cannot be read") from error
            source, destination, seed, key = flower.share_keys_plaintext_separate(plain)
            if (source, destination) != (seat, own) or seat == own:
                raise Refusal(f"the shares from seat {seat} of the secure sum are another's")
            self.held[seat] = seed, key
        lower, higher = _pair_seeds(self.masking, own, sealed, roll)
        add_masks(term, [self.seed, *lower], higher)

    def reveal(self, summed: Collection[int]) -> dict[int, bytes]:
        """Give its share of each summed seat's seed, and of each other peer's key: never both of one seat."""
        self._take_step(3)
        if self._seat not in summed or not self.held.keys() >= {*summed}:
            raise Refusal("the sum is said to lack this site, or to hold one that it did not mask against")
        self._require_enough(summed)
        return {seat: seed if seat in summed else key for seat, (seed, key) in self.held.items()}

    def _take_step(self, number: int) -> None:
        if self.steps_taken != number - 1:
            raise Refusal(OUT_OF_TURN)
        self.steps_taken = number

    def _require_enough(self, seats: Collection[int]) -> None:
        if len(seats) < self._roll.threshold:
            raise Refusal(f"the secure sum has {len(seats)} of the {self._roll.threshold} sites it needs")

    def _seal(self, seat: int) -> bytes:
        if seat not in self.seals:
            self.seals[seat] = _agreed(self.sealing, self._roll.keys[seat].sealing)
        return self.seals[seat]

    @property
    def _roll(self) -> Roll:
        assert self.roll
        return self.roll

    @property
    def _seat(self) -> int:
        return self._roll.keys.index(self.public)


class Collector:
    """The server's part in one sum. It holds nothing that unmasks a single term."""

    def __init__(self, roll: Roll) -> None:
        self.roll = roll
        self.summed: set[int] = set()
        self._sealed: dict[int, Mapping[int, bytes]] = {}  # by the seat that made them
        self._masking: set[int] = set()
        self._total: Blocks = {}
        self._shares = defaultdict[int, list[bytes]](list)

    def take_sealed(self, seat: int, sealed: Mapping[int, bytes]) -> None:
        """Keep a seat's encrypted shares. Raises ValueError unless there is one for each other seat."""
        if sealed.keys() != {*range(len(self.roll.keys))} - {seat}:
            raise ValueError("it has no share for some site")
        self._sealed[seat] = sealed

    def begin_masking(self, seats: Collection[int]) -> None:
        """Fix who masks against whom."""
        self._masking = {*seats}

    def sealed_for(self, seat: int) -> dict[int, bytes]:
        return {peer: self._sealed[peer][seat] for peer in self._masking - {seat}}

    def add(self, seat: int, term: Blocks) -> None:
        """Add a masked term. A block that some term lacks is dropped, since its masks cannot cancel."""
        self._total = added(self._total, term) if self.summed else term
        self.summed.add(seat)

    def take_shares(self, seat: int, shares: Mapping[int, bytes]) -> None:
        """Keep what a seat revealed. Raises ValueError unless it has a share of its own for each peer."""
        place = (seat + 1).to_bytes(4, "little")  # with which Flower's shares begin
        if shares.keys() != self._masking or not all(each.startswith(place) for each in shares.values()):
            raise ValueError("it does not hold this site's share for each site")
        for peer, share in shares.items():
            self._shares[peer].append(share)

    def total(self) -> Blocks:
        """Give the sum of the terms, once. Raises ValueError if the shares do not rebuild the secrets."""
        needed, seeds, others = self.roll.threshold, list[bytes](), list[bytes]()
        for seat in self._masking:
            if len(shares := self._shares[seat][:needed]) < needed:
                raise ValueError(f"{len(shares)} of the {needed} sites that it takes helped to unmask it")
            try:
                secret = flower.combine_shares(shares)
                if seat in self.summed:
                    seeds.append(secret)
                else:  # the masks that the absent site would have added cancel those of the others
                    lower, higher = _pair_seeds(secret, seat, self.summed, self.roll)
                    others += lower
                    seeds += higher
            except (ValueError, TypeError) as error:
                raise ValueError("a site gave false shares") from error
        total, self._total = self._total, {}
        add_masks(total, others, seeds)
        return total


def added(total: Blocks, term: Blocks) -> Blocks:
    """Add, in place, the blocks that both have in the same size, and give just those."""
    common = {name: each for name, each in total.items() if name in term and term[name].shape == each.shape}
    for name, each in common.items():
        each += term[name]
    return common


def is_usable(keys: Keys) -> bool:
    """Whether another site could agree on a secret with each of these keys."""
    own, _ = flower.generate_key_pairs()
    try:
        for key in (keys.masking, keys.sealing):
            flower.generate_shared_key(own, flower.bytes_to_public_key(key))
    except Exception:  # whatever `cryptography` makes of a hostile key
        return False
    return True


def _agreed(private: bytes, public: bytes) -> bytes:
    own, other = flower.bytes_to_private_key(private), flower.bytes_to_public_key(public)
    return bytes(flower.generate_shared_key(own, other))


def _pair_seeds(key: bytes, own: int, peers: Collection[int], roll: Roll) -> tuple[list[bytes], list[bytes]]:
    """The seeds that a seat agrees with the peers below it, whose masks it adds, and with those above."""
    seeds = {peer: _agreed(key, roll.keys[peer].masking) for peer in peers}
    return [s for peer, s in seeds.items() if peer < own], [s for peer, s in seeds.items() if peer > own]
