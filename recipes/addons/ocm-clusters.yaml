apiVersion: cluster.open-cluster-management.io/v1beta2
kind: ManagedClusterSet
metadata: { name: "${kimg.cluster_set}" }
spec:
  clusterSelector: { selectorType: ExclusiveClusterSetLabel }
---
apiVersion: cluster.open-cluster-management.io/v1
kind: ManagedCluster
metadata:
  name: "${kimg.item}"
  labels: { cluster.open-cluster-management.io/clusterset: "${kimg.cluster_set}" }
  annotations:
    kimg/for-each: "${kimg.fleet}"
    # Deleting one removes what the hub has placed on that cluster.
    kimg/keep: ""
spec:
  hubAcceptsClient: true
