"""Several machines, on Ray Serve. Start at `app.py`.

    client -> ingress -> replica -> the ordinary server, as the replica's child process

The ingress only routes, and the replica only relays. The server answers every route itself, with
the cluster's names (`names/`) in place of a state directory.
"""
