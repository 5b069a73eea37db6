"""A training whose steps differ. Sleeps set its time: 2 ms for each token of a call. The arguments name its habits."""

import collections
import functools
import random
import sys
import time

import torch
from torch._dynamo.callback import CallbackTrigger, callback_handler
from torch.nn.functional import scaled_dot_product_attention

weight = torch.nn.Parameter(torch.ones(8))
optimizer = torch.optim.SGD([weight], 1e-4)
first_use = functools.cache(lambda length: time.sleep(0.1))
uses = collections.Counter()
random.seed(0)


def attend(length):
    x = torch.randn(1, 2, length, 8) * weight
    time.sleep(length / 500)
    return scaled_dot_product_attention(x, x, x).sum()


for step in range(10 if "short" in sys.argv else 100_000):
    length = random.randrange(16, 36, 2) if "lengths" in sys.argv else 25
    length = 16 + step % 10 * 2 if "buckets" in sys.argv else 16 + step // 2 if "sorted" in sys.argv else length
    length = (25, 26, 27, 25, 28)[step % 5] if "one_repeats" in sys.argv else length
    length = 26 + step if "mostly_new" in sys.argv and step % 6 else length
    if "first_uses" in sys.argv:
        first_use(length)
    uses[length] += 1
    if "graphs" in sys.argv and uses[length] == 2:  # as under mode="reduce-overhead"
        with callback_handler.install_callbacks(CallbackTrigger.CUDAGRAPH_RECORDING, ""):
            time.sleep(0.2)
    if "sampling" in sys.argv and step % 4 == 0:
        with torch.no_grad():
            attend(100)
    attend(length).backward()
    optimizer.step()
