apiVersion: v1
kind: ServiceAccount
metadata: { name: aws-controller }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: aws-controller }
rules:
  - apiGroups: [""]
    resources: [nodes, services]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [services, services/status]
    verbs: [patch, update]
  - apiGroups: ["", events.k8s.io]
    resources: [events]
    verbs: [create, patch, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: aws-controller }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: aws-controller }
subjects:
  - { kind: ServiceAccount, name: aws-controller, namespace: kube-system }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: aws-controller }
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [cloud-controller-manager]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [extension-apiserver-authentication]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: aws-controller }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: aws-controller }
subjects:
  - { kind: ServiceAccount, name: aws-controller, namespace: kube-system }
---
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: aws-controller }
spec:
  selector:
    matchLabels: { k8s-app: aws-controller }
  template:
    metadata:
      labels: { k8s-app: aws-controller }
      annotations:
        # Here and not in a ConfigMap, so that a change restarts the pods.
        cloud-config: |
          [Global]
          KubernetesClusterID = ${kimg.cluster_id}
    spec:
      serviceAccountName: aws-controller
      priorityClassName: system-cluster-critical
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{ key: node-role.kubernetes.io/control-plane, operator: Exists }]
      tolerations: [{ operator: Exists }]
      # Only root on the host's network reaches the metadata service.
      hostNetwork: true
      securityContext:
        runAsUser: 0
        seccompProfile: { type: RuntimeDefault }
      containers:
        # The recipe sets the image.
        - name: controller
          command: [/bin/aws-cloud-controller-manager]
          args:
            - --cloud-provider=aws
            - --cloud-config=/etc/cloud/config
            - --cluster-name=${kimg.cluster}
            # Nodes are the agent's, and routes the pod network's.
            - --controllers=service-lb-controller
            - --configure-cloud-routes=false
            - --bind-address=127.0.0.1
          resources:
            requests: { cpu: 50m, memory: 64Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          livenessProbe:
            httpGet: { scheme: HTTPS, host: 127.0.0.1, port: 10258, path: /healthz }
            initialDelaySeconds: 60
            timeoutSeconds: 10
          volumeMounts:
            - { name: config, mountPath: /etc/cloud, readOnly: true }
      volumes:
        - name: config
          downwardAPI:
            items:
              - { path: config, fieldRef: { fieldPath: "metadata.annotations['cloud-config']" } }
