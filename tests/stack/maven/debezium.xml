<!-- Debezium's Postgres connector and outbox router, less the jars that Connect provides. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>walpost.tests</groupId>
  <artifactId>debezium</artifactId>
  <version>0</version>
  <properties>
    <excludeArtifactIds>kafka-clients,connect-api,slf4j-api</excludeArtifactIds>
  </properties>
  <dependencies>
    <dependency>
      <groupId>io.debezium</groupId>
      <artifactId>debezium-connector-postgres</artifactId>
      <version>3.8.0.Final</version>
    </dependency>
  </dependencies>
</project>
