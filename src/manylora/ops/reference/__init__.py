"""Every op in plain torch. The kernels must equal these, and devices without kernels run them."""
