"""A kind of certificate is a module with `assess(subject)`, which gives None where it has no place."""

from fedwitness.certify.kinds import clipped_update, coupling, crfl, disjoint_groups, privacy

KINDS = [crfl.assess, coupling.assess, clipped_update.assess, disjoint_groups.assess, privacy.assess]
