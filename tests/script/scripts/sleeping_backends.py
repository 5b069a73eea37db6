"""For uneven.py: its own kernel, with sleeps on top."""

import functools
import os
import time

from torch.nn.functional import scaled_dot_product_attention

from attnbench.attention import register


def sleeping(seconds_for):
    def attend(q, k, v, plan):
        if "ATTNBENCH_KEEPER" in os.environ:  # not in the check
            seconds_for(q.shape[1])
        return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)

    return attend


register("equal")(sleeping(lambda length: None))
register("slower")(sleeping(lambda length: time.sleep(length / 5000)))
register("plans_once")(sleeping(functools.cache(lambda length: time.sleep(0.1))))
