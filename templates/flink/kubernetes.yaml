# A session cluster for the Flink Kubernetes operator: two TaskManagers with two slots each.
# It needs the operator 1.11 or later, which gives Java 17 the --add-opens flags that Flink needs.
# The operator's Helm chart also makes the service account `flink`.
#
# 1. Build the worker image from the repository's root, and push it:
#      docker build -f templates/flink/Dockerfile -t registry.example/beam-tok-worker:1 .
#      docker push registry.example/beam-tok-worker:1
# 2. Below, set that image, a storage class that offers ReadWriteMany, and the number of replicas. For gated Hub files,
#    store a token under the key hf-token in a secret named beam-tok.
# 3. Start the cluster, and forward its REST port:
#      kubectl apply -f templates/flink/kubernetes.yaml
#      kubectl port-forward service/beam-tok-rest 8081
# 4. Submit with the command in docs/flink.md. The config's paths must be URLs of an object store, or lie below /data
#    with the same volume mounted there on your machine.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: beam-tok-data
spec:
  # Every worker reads and writes this volume, so its class must be a network file system.
  storageClassName: nfs
  accessModes:
    - ReadWriteMany
  resources:
    requests:
      storage: 500Gi
---
apiVersion: flink.apache.org/v1beta1
kind: FlinkDeployment
metadata:
  name: beam-tok
spec:
  image: flink:1.20.5-java17
  flinkVersion: v1_20
  # In this mode the TaskManagers run before a job arrives, so `beam-tok run` can count their slots.
  mode: standalone
  serviceAccount: flink
  flinkConfiguration:
    taskmanager.numberOfTaskSlots: "2"
    taskmanager.memory.network.min: 256m
    taskmanager.memory.task.off-heap.size: 768m
    taskmanager.memory.jvm-metaspace.size: 512m
    taskmanager.memory.managed.size: 512m
    # Tasks that fail together count as one attempt here. With fixed-delay, a lost machine costs one for each.
    restart-strategy.type: exponential-delay
    restart-strategy.exponential-delay.initial-backoff: 5 s
    restart-strategy.exponential-delay.max-backoff: 15 s
    restart-strategy.exponential-delay.attempts-before-reset-backoff: "10"
  jobManager:
    resource:
      cpu: 1
      memory: 2048m
  taskManager:
    replicas: 2
    resource:
      cpu: 1
      memory: 4096m
    podTemplate:
      spec:
        containers:
          # The operator fills in the container of this name.
          - name: flink-main-container
          - name: workers
            image: registry.example/beam-tok-worker:1
            env:
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef:
                    name: beam-tok
                    key: hf-token
                    optional: true
            readinessProbe:
              tcpSocket:
                port: 50000
            resources:
              requests:
                cpu: "2"
                memory: 8Gi
              limits:
                memory: 8Gi
            volumeMounts:
              - name: data
                mountPath: /data
        volumes:
          - name: data
            persistentVolumeClaim:
              claimName: beam-tok-data
