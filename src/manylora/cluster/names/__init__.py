"""The adapter names that all replicas share.

the server's registry -> client.py -> service.py -> coordinator.py -> storage.py
(in the server's process)             (replica)     (one actor)       (S3 or a folder)
"""
