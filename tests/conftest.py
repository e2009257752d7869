import os

import torch

# Triton reads this once, when it is imported, and collecting any folder of tests may import it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
