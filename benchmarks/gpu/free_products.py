"""The `relax` command, with cuBLAS free to choose its kernels. Under --in-process, it shows what exactness costs."""

import sys

from relax.backends.torch.triton import products
from relax.cli.main import main

if __name__ == "__main__":
    products.turn_off_split_k = lambda: None
    products._library_product = products.triton_product = lambda inputs, weight: inputs @ weight.T
    sys.exit(main())
