apiVersion: v2
name: dlock
description: Locks and leader election on Leases, PostgreSQL, MySQL, Redis or ZooKeeper
type: application
version: 0.1.0
appVersion: 0.1.0
# Native sidecars are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
keywords: [lock, leader-election, operator]
