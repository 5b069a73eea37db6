"""Takes the secrets out of results: out of all that are saved or shown, and out of those that were stored with them."""

from attnbench.config.secrets import hidden
from attnbench.redaction import secrets_in_tree
from attnbench.results.record import Results


def without_secrets(results: Results) -> Results:
    """Give a copy with placeholders, or the results themselves if they hold no secret."""
    whole = results.model_dump(mode="json")
    given = secrets_in_tree([whole["config"], whole["invocation"]])
    redacted = hidden(whole, (cell.config for cell in results.cells), given)
    if redacted == whole:
        return results
    copy = Results.model_validate(redacted)
    if results.invocation and copy.invocation and results.command == results.invocation.command(copy.kind, copy.shard):
        copy.command = copy.invocation.command(copy.kind, copy.shard)  # a shell needs the placeholders quoted
    return copy
