# A session cluster for the Flink Kubernetes operator: two TaskManagers with two slots each.
# Set the worker image and the storage class. docs/flink.md goes from here to a finished job.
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
  image: flink:1.20-java17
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
    restart-strategy.type: fixed-delay
    restart-strategy.fixed-delay.attempts: "10"
    restart-strategy.fixed-delay.delay: 5 s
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
            image: registry.example/beam-tok-worker:latest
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
