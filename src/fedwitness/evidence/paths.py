"""The names of a run folder's files."""

LEDGER = "ledger.jsonl"
METRICS = "metrics.jsonl"
EVALUATIONS = "evaluations.jsonl"
GLOBAL = "global.safetensors"
PUBLIC_KEY = "public-key.pem"
MODEL_CODE = "model"
OWN_CODE = "code"  # of a user's own rule or attack. It is a record, and is never run from there.
MODELS = "models"
BASE = "models/base.safetensors"  # the tensors that no message holds
MODEL_CONFIG = "models/config.json"  # of a Hugging Face language model
ADAPTER_CONFIG = "models/adapter_config.json"
ADAPTER_REST = "models/adapter_rest.safetensors"  # the adapter's tensors that no message holds
SECRETS = "secrets"
MARK_KEY = "secrets/mark.key"
SIGNING_KEY = "secrets/signing.key"
TRIGGER_MATERIAL = "secrets/triggers.safetensors"
TRAINING_DIGEST = "secrets/training-data.digest"
ANCHORS = "secrets/anchors.safetensors"
# These may tell of a client's data, and tracing does not need them.
NOT_EXPORTED = (ANCHORS, TRAINING_DIGEST)
TIMESTAMPS = "timestamps"
STRATEGY = "strategy"
ACTIVITY = "status.json"
REFUSALS = "refusals.json"
LOCK = ".lock"
UNFINISHED = ".unfinished"  # present while a folder is being set up, when nothing has left it yet


def strategy_file(round: int) -> str:
    """Name the file of a wrapped strategy's state after that round."""
    return f"{STRATEGY}/{round:06}.safetensors"


def model_file(number: int) -> str:
    """Name the file of an unmarked model."""
    return f"{MODELS}/{number:06}.safetensors"


def kept_file(number: int) -> str:
    """Name the file with what is left of a pruned model."""
    return f"{MODELS}/{number:06}.kept.safetensors"


def timestamp_file(line: int) -> str:
    """Name the file with the timestamp of a ledger line."""
    return f"{TIMESTAMPS}/line-{line:09}.tsr"
