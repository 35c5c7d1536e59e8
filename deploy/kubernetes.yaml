# Two replicas of the image that Containerfile builds. First:
#   kubectl create secret generic plateau --from-file=keys
apiVersion: apps/v1
kind: Deployment
metadata:
  name: plateau
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: plateau}
  template:
    metadata:
      labels: {app: plateau}
    spec:
      # The time that the answers in hand have after SIGTERM.
      terminationGracePeriodSeconds: 300
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: plateau
          image: plateau
          imagePullPolicy: IfNotPresent
          args: [--model, "hf:HuggingFaceTB/SmolLM2-135M-Instruct", --ctx-size, "8192", --api-key-file, /secrets/keys]
          ports:
            - {name: http, containerPort: 8080}
          # Memory is fixed, so the request is the limit. `harness plan` gives the figure for another model or pool.
          resources:
            requests: {cpu: 2, memory: 768Mi}
            limits: {cpu: 2, memory: 768Mi}
          # No liveness probe: it would kill a replica that drains, and one whose engine fails exits by itself.
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          # A Service does not retry a 503, so SIGTERM waits until it has stopped sending requests.
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: keys, mountPath: /secrets, readOnly: true}
      volumes:
        - {name: cache, emptyDir: {}}
        - {name: keys, secret: {secretName: plateau}}
---
apiVersion: v1
kind: Service
metadata:
  name: plateau
spec:
  selector: {app: plateau}
  # The nearest that a Service has to keeping a conversation on one replica. nginx.conf does it by content.
  sessionAffinity: ClientIP
  ports:
    - {name: http, port: 8080, targetPort: http}
