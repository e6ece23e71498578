import java.util.Map;
import java.util.Set;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Makes a broker as strict as a managed service, for topics whose names say so. */
public class ManagedPolicy implements CreateTopicPolicy {
  /** What MSK Serverless lets a user set. */
  private static final Set<String> EDITABLE =
      Set.of("cleanup.policy", "compression.type", "max.message.bytes", "message.timestamp.type", "retention.bytes", "retention.ms");

  @Override
  public void validate(RequestMetadata request) {
    if (!request.topic().contains("managed")) {
      return;
    }
    request.configs().forEach((key, value) -> {
      boolean tooLarge = key.equals("max.message.bytes") && Long.parseLong(value) > 1_048_588;
      boolean tooLong = key.equals("retention.ms") && Long.parseLong(value) > 604_800_000;
      if (!EDITABLE.contains(key) || tooLarge || tooLong) {
        throw new PolicyViolationException(key + " cannot be " + value);
      }
    });
  }

  @Override
  public void configure(Map<String, ?> configs) {}

  @Override
  public void close() {}
}
