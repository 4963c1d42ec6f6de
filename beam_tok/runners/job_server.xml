<?xml version="1.0" encoding="UTF-8"?>
<!--
  Builds Beam's job server as beam-job-server/job-server.jar in the current folder, for machines that can't get the
  ready-made one. Give Maven the cluster's version, as -Dflink=1.20 or -Dspark=3.5.10.
-->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>beam_tok</groupId>
  <artifactId>job-server</artifactId>
  <version>1</version>

  <properties>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
    <beam.version>2.77.0</beam.version>
    <folder>${user.dir}/beam-job-server</folder>
  </properties>

  <profiles>
    <profile>
      <id>flink</id>
      <activation>
        <property><name>flink</name></property>
      </activation>
      <properties>
        <main.class>org.apache.beam.runners.flink.FlinkJobServerDriver</main.class>
      </properties>
      <dependencies>
        <dependency>
          <groupId>org.apache.beam</groupId>
          <artifactId>beam-runners-flink-${flink}</artifactId>
          <version>${beam.version}</version>
        </dependency>
        <dependency>
          <groupId>org.slf4j</groupId>
          <artifactId>slf4j-simple</artifactId>
          <version>2.0.16</version>
        </dependency>
      </dependencies>
    </profile>

    <profile>
      <id>spark</id>
      <activation>
        <property><name>spark</name></property>
      </activation>
      <properties>
        <main.class>org.apache.beam.runners.spark.SparkJobServerDriver</main.class>
      </properties>
      <!-- Beam and Spark ask for different releases of Jackson, whose parts work only with their own. -->
      <dependencyManagement>
        <dependencies>
          <dependency>
            <groupId>com.fasterxml.jackson</groupId>
            <artifactId>jackson-bom</artifactId>
            <version>2.15.2</version>
            <type>pom</type>
            <scope>import</scope>
          </dependency>
        </dependencies>
      </dependencyManagement>
      <dependencies>
        <!-- Spark comes first, so that its versions of shared libraries win, as they do on the executors. -->
        <dependency>
          <groupId>org.apache.spark</groupId>
          <artifactId>spark-core_2.12</artifactId>
          <version>${spark}</version>
          <exclusions>
            <!-- RocksDB is large and unused, and the log goes to slf4j-simple. -->
            <exclusion><groupId>org.rocksdb</groupId><artifactId>*</artifactId></exclusion>
            <exclusion><groupId>org.apache.logging.log4j</groupId><artifactId>log4j-slf4j2-impl</artifactId></exclusion>
          </exclusions>
        </dependency>
        <dependency>
          <groupId>org.apache.spark</groupId>
          <artifactId>spark-streaming_2.12</artifactId>
          <version>${spark}</version>
        </dependency>
        <dependency>
          <groupId>org.apache.beam</groupId>
          <artifactId>beam-runners-spark-3</artifactId>
          <version>${beam.version}</version>
          <exclusions>
            <exclusion><groupId>org.apache.spark</groupId><artifactId>*</artifactId></exclusion>
            <!-- Only Google's storage client uses this. Beam has its own copy of gRPC. -->
            <exclusion><groupId>io.grpc</groupId><artifactId>grpc-xds</artifactId></exclusion>
          </exclusions>
        </dependency>
        <dependency>
          <groupId>org.slf4j</groupId>
          <artifactId>slf4j-simple</artifactId>
          <version>2.0.16</version>
        </dependency>
      </dependencies>
    </profile>
  </profiles>

  <build>
    <directory>${folder}</directory>
    <finalName>job-server</finalName>
    <plugins>
      <plugin>
        <artifactId>maven-shade-plugin</artifactId>
        <version>3.6.0</version>
        <executions>
          <execution>
            <phase>package</phase>
            <goals>
              <goal>shade</goal>
            </goals>
            <configuration>
              <createDependencyReducedPom>false</createDependencyReducedPom>
              <filters>
                <filter>
                  <artifact>*:*</artifact>
                  <excludes>
                    <!-- A dependency's signature is invalid for the merged jar. -->
                    <exclude>META-INF/*.SF</exclude>
                    <exclude>META-INF/*.DSA</exclude>
                    <exclude>META-INF/*.RSA</exclude>
                  </excludes>
                </filter>
                <filter>
                  <!-- Java reads no gs:// file, and registering that scheme fails with Spark's old Guava. -->
                  <artifact>org.apache.beam:beam-sdks-java-extensions-google-cloud-platform-core</artifact>
                  <excludes>
                    <exclude>META-INF/services/*</exclude>
                  </excludes>
                </filter>
              </filters>
              <transformers>
                <transformer implementation="org.apache.maven.plugins.shade.resource.ServicesResourceTransformer"/>
                <transformer implementation="org.apache.maven.plugins.shade.resource.ManifestResourceTransformer">
                  <mainClass>${main.class}</mainClass>
                </transformer>
              </transformers>
            </configuration>
          </execution>
        </executions>
      </plugin>
    </plugins>
  </build>
</project>
