"""Reading an exported session."""

from retinue.kernel import Requested
from retinue.sessions import export


def answered_requests(exported):
    """Each request that a model answered, rebuilt from the export alone, in the order answered."""
    for found in export.read(exported).in_context():
        sent = {key: iter(requests) for key, requests in found.requests.items()}
        for record in found.run.records:
            if isinstance(record, Requested):
                request = next(sent[record.key])
                if record.usage.requests:
                    yield request
