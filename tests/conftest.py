import gc
import os

import torch

# No test may ask a cloud's metadata service for credentials, even by mistake.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true", GCSFS_NO_TELEMETRY="1")

# Triton reads this once, when it is imported, and collecting any folder of tests may import it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_finish():
    # Every run ends with a collection, which would spend half a second on the imports' objects.
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton's bindings report what is frozen as leaked.
