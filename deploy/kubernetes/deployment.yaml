# One server, without Ray. This file has not been run.
#
#   kubectl create secret generic manylora \
#     --from-literal=MANYLORA_API_KEY=... --from-literal=MANYLORA_ADMIN_API_KEY=...
#
# A load reaches only the pod that takes it, so keep one replica, and use --tp or --dp for more
# GPUs. For more pods, use rayservice.yaml, or a shared --lora-dir and no --state-dir.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: manylora
spec:
  replicas: 1
  strategy: {type: Recreate}  # one server at a time may use the state directory
  selector:
    matchLabels: {app: manylora}
  template:
    metadata:
      labels: {app: manylora}
    spec:
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      terminationGracePeriodSeconds: 60  # more than --drain-seconds
      containers:
        - name: server
          image: manylora:0.2.0  # from deploy/Dockerfile
          args:
            - serve
            - Qwen/Qwen3-8B
            - --device=cuda  # stop if the GPU cannot be used, and do not serve on the CPU
            - --host=0.0.0.0
            - --state-dir=/state
          envFrom:
            - secretRef: {name: manylora}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 4}
            limits: {memory: 64Gi, nvidia.com/gpu: 1}
          startupProbe:  # 503 until the model is downloaded and loaded
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: data, mountPath: /state, subPath: state}
            - {name: data, mountPath: /home/manylora/.cache, subPath: cache}
            - {name: shm, mountPath: /dev/shm}  # for NCCL, with --tp
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: manylora}
        - name: shm
          emptyDir: {medium: Memory}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: manylora
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: manylora
spec:
  selector: {app: manylora}
  ports:
    - {name: http, port: 8000, targetPort: http}
