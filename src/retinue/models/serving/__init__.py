"""The server's side of the model protocols, for any HTTP library.

`chat`, `responses` and `messages` each have the same functions. `read` makes a `ServedRequest` of a
body, or raises `UsageError`. `write` gives the JSON of a reply, `stream` its server-sent events,
and `error` the JSON of a failure.
"""
