<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>dev.dlock</groupId>
  <artifactId>dlock</artifactId>
  <version>@VERSION@</version>
  <name>dlock</name>
  <description>Locks with fencing tokens, on Kubernetes Leases, PostgreSQL, MySQL, Redis or ZooKeeper</description>
  <licenses>
    <license>
      <name>Apache-2.0</name>
      <url>https://www.apache.org/licenses/LICENSE-2.0</url>
    </license>
  </licenses>
</project>
