# A standing cluster under KubeRay: a head with no GPU, and 2 workers of 8. Submit to it with ray-job.sh.
# It needs the secret relax-token and the ReadWriteMany claim relax-shared: see docs/deployment.md.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: relax
spec:
  rayVersion: 2.61.0
  headGroupSpec:
    rayStartParams:
      dashboard-host: 0.0.0.0
      num-gpus: "0"
    template:
      spec:
        securityContext: &security {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
        containers:
          - name: ray-head
            image: &image registry.example.com/relax:cuda
            env: &env
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom: {secretKeyRef: {name: relax-token, key: token}}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            resources:
              limits: {cpu: "16", memory: 64Gi}
            volumeMounts: &mounts
              - {name: shared, mountPath: /shared}
              - {name: shm, mountPath: /dev/shm}
        volumes: &volumes
          - name: shared
            persistentVolumeClaim: {claimName: relax-shared}
          - name: shm
            emptyDir: {medium: Memory}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 2
      rayStartParams: {}
      template:
        spec:
          securityContext: *security
          containers:
            - name: ray-worker
              image: *image
              env: *env
              resources:
                limits: {nvidia.com/gpu: "8", cpu: "96", memory: 1000Gi}
              volumeMounts: *mounts
          volumes: *volumes
