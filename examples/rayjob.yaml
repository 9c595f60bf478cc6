# A KubeRay job: a GPU head for the learner, and CPU pods that scale from zero for the workers.
# It needs KubeRay 1.6 or later. Put in your image, your bucket and your command. Then:
#
#   kubectl apply -f examples/rayjob.yaml
#
# docs/launching.md says how to build the image, and what the tests prove of this file.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: rollick
spec:
  entrypoint: >-
    rollick train appo CartPole-v1 --steps 1e7 --set max_workers=32
    --out s3://my-bucket/night --resume
  # Each retry has a new cluster, and goes on from the newest checkpoint in the store.
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    # The operator calls the dashboard from another pod, so it cannot stay on loopback.
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      # It offers no CPU, which keeps workers off the learner's cores.
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          containers:
            - name: ray-head
              image: &image registry.example.com/rollick:1
              # The store's keys, as AWS_ACCESS_KEY_ID and so on, unless the pod has a role.
              envFrom:
                - secretRef: {name: rollick-store, optional: true}
              resources:
                limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
    workerGroupSpecs:
      - groupName: workers
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: *image
                resources:
                  limits: {cpu: "4", memory: 8Gi}
