apiVersion: v2
name: mq
description: A message broker for durable streams and work queues
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
