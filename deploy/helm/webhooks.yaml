# The process that takes deliveries, and its way in from the internet. See docs/kubernetes.md.
# Apply this file in the namespace of the release that values.yaml configures.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: airflow-webhooks
spec:
  # GitHub and GitLab do not retry, so a pod must be answering at all times.
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: airflow-webhooks}
  template:
    metadata:
      labels: {app.kubernetes.io/name: airflow-webhooks}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext: {runAsNonRoot: true, runAsUser: 50000, runAsGroup: 0}
      containers:
        - name: webhooks
          image: registry.example.com/airflow:3.3.2-1
          args: [airflow, api-server, --apps, webhooks, --port, "8080", --workers, "1"]
          ports:
            - {name: http, containerPort: 8080}
          env:
            - name: AIRFLOW__DATABASE__SQL_ALCHEMY_CONN
              valueFrom:
                secretKeyRef: {name: airflow-metadata, key: connection}
            - name: AIRFLOW__CORE__FERNET_KEY
              valueFrom:
                secretKeyRef: {name: airflow-fernet-key, key: fernet-key}
            - name: AIRFLOW_CONN_WEBHOOK_GITHUB
              valueFrom:
                secretKeyRef: {name: airflow-webhooks, key: github}
          volumeMounts:
            - {name: config, mountPath: /opt/airflow/airflow.cfg, subPath: airflow.cfg, readOnly: true}
          startupProbe:
            httpGet: {path: /webhooks/_health, port: http}
            periodSeconds: 5
            failureThreshold: 24
          readinessProbe:
            httpGet: {path: /webhooks/_health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /webhooks/_health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # The pod keeps answering until the ingress controller has stopped sending to it.
            preStop:
              exec: {command: [sleep, "15"]}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes:
        # The chart writes this ConfigMap from "config" in values.yaml.
        - name: config
          configMap: {name: airflow-config}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: airflow-webhooks
spec:
  minAvailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: airflow-webhooks}
---
apiVersion: v1
kind: Service
metadata:
  name: airflow-webhooks
spec:
  selector: {app.kubernetes.io/name: airflow-webhooks}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: airflow-webhooks
  # With another controller, set its equivalents of these two.
  annotations:
    # As large as [webhooks] max_body_bytes.
    nginx.ingress.kubernetes.io/proxy-body-size: 25m
    # Callbacks and some senders have a secret in the URL, as ?token=.
    nginx.ingress.kubernetes.io/enable-access-log: "false"
spec:
  ingressClassName: nginx
  tls:
    - hosts: [hooks.example.com]
      secretName: airflow-webhooks-tls
  rules:
    - host: hooks.example.com
      http:
        paths:
          - path: /webhooks/
            pathType: Prefix
            backend:
              service:
                name: airflow-webhooks
                port: {name: http}
