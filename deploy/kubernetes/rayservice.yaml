# Several machines, under the KubeRay operator. This file has not been run.
#
# The secret `manylora` holds MANYLORA_API_KEY, MANYLORA_ADMIN_API_KEY and the store's credentials.
# Expose only the service manylora-serve-svc. Whoever reaches any other port of these pods can run
# code on them: fence those off with a NetworkPolicy.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: manylora
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: manylora
        route_prefix: /
        import_path: manylora.cluster.app:build
        args:
          serve: [Qwen/Qwen3-8B, --device, cuda]
          store: s3://my-bucket/manylora
          cache_size: 50GiB
        deployments:
          - name: server
            autoscaling_config: {min_replicas: 2, max_replicas: 8, target_ongoing_requests: 128}
            ray_actor_options: {num_gpus: 1, num_cpus: 4}
          - name: ingress
            num_replicas: 2
  rayClusterConfig:
    rayVersion: "2.61.0"  # as in the image
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray-head
              image: manylora:0.2.0  # from deploy/Dockerfile
              envFrom:
                - secretRef: {name: manylora}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: 4, memory: 8Gi}
              readinessProbe:
                httpGet: {path: /api/gcs_healthz, port: dashboard}
                periodSeconds: 5
                timeoutSeconds: 5
              livenessProbe:
                httpGet: {path: /api/gcs_healthz, port: dashboard}
                initialDelaySeconds: 30
                periodSeconds: 10
                timeoutSeconds: 5
                failureThreshold: 12
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            terminationGracePeriodSeconds: 90
            containers:
              - name: ray-worker
                image: manylora:0.2.0
                envFrom:
                  - secretRef: {name: manylora}
                ports:
                  - {name: serve, containerPort: 8000}
                  - {name: agent, containerPort: 52365}
                resources:
                  limits: {cpu: 8, memory: 64Gi, ephemeral-storage: 100Gi, nvidia.com/gpu: 1}
                # These ask about Ray on this pod. Ray itself watches the server, and restarts it.
                readinessProbe:
                  httpGet: {path: /-/healthz, port: serve}
                  periodSeconds: 5
                  timeoutSeconds: 5
                livenessProbe:
                  httpGet: {path: /api/local_raylet_healthz, port: agent}
                  initialDelaySeconds: 30
                  periodSeconds: 10
                  timeoutSeconds: 5
                  failureThreshold: 12
