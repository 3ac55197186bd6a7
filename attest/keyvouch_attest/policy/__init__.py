"""An owner's policy: which genuine machines may have a key."""

from keyvouch_attest.policy.document import Appraisal, Policy
from keyvouch_attest.policy.draft import draft_policy

__all__ = ["Appraisal", "Policy", "draft_policy"]
