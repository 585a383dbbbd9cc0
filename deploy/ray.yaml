# manylora on Ray Serve: `serve run deploy/ray.yaml`, or `serve deploy deploy/ray.yaml` for a
# cluster that is up already. docs/scaling.md explains it. Keep Ray's own ports private.
proxy_location: EveryNode
http_options:
  host: 127.0.0.1  # before 0.0.0.0, give every node MANYLORA_API_KEY
  port: 8000

applications:
  - name: manylora
    route_prefix: /
    import_path: manylora.cluster.app:build
    args:
      # What follows `manylora serve`: any flags but --host, --port and --state-dir.
      serve: [HuggingFaceTB/SmolLM2-135M-Instruct, --device, cuda, --tp, 1]
      # Names and adapters are kept here. For several machines, give a URL such as
      # s3://bucket/manylora, or a folder that all of them have mounted.
      store: /var/tmp/manylora-store
      cache_size: 50GiB       # of adapters' files on each replica's disk
      max_body_size: 16MiB    # held by the ingress; a larger load goes by the store
      max_upload_size: 16GiB

    deployments:
      - name: server
        num_replicas: 2
        # Or, in place of num_replicas:
        # autoscaling_config: {min_replicas: 1, max_replicas: 8, target_ongoing_requests: 128}
        ray_actor_options:
          num_gpus: 1  # as many as --tp; or 0, with --device cpu
          num_cpus: 4
        max_ongoing_requests: 1024  # on one replica
        max_queued_requests: 4096   # at one ingress, beyond which a request gets a 429
      - name: ingress
        num_replicas: 2
