"""Swaps attention that a model writes out, as in `(q @ k.mT * scale).masked_fill(hidden, -inf).softmax(-1) @ v`.

1. A search (`workloads/written_out.py`) watches a step as it is. `follower.py` notes what is done to the result of each
   product as a `Chain`. Where a chain passes a softmax and meets a second product, it is a `Reading`, and the search
   proves that against the step's own result.
2. `rewriting.py` changes the functions that hold those two products, so that they call `product` in `places.py`.
3. In eager code the first product then gives a `Deferred` tensor, which computes nothing until somebody reads it. The
   second product becomes one call (`fusing.py`), which goes to the router as a call to SDPA does.
4. Compiled code is traced as it is. At the second product `in_graphs.py` follows the chain through Dynamo's graph, and
   puts the fused call in its place. The compiler drops the rest, unless somebody reads it.
"""
