import torch

from attnbench.attention.check import Case, check_case


def check_operator(backend, problem, lengths, *, seed=0, **options):
    """The operator check with another seed, or with further arguments of a `Case`."""
    generator = torch.Generator(problem.device).manual_seed(seed)
    return check_case(Case(backend, problem, lengths, generator=generator, **options))
