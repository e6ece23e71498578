import java.io.IOException;
import java.io.OutputStream;
import java.lang.reflect.AccessibleObject;
import java.net.InetAddress;
import java.util.List;
import org.apache.beam.runners.flink.FlinkJobServerDriver;
import org.apache.beam.sdk.expansion.service.ExpansionServer;
import org.apache.beam.sdk.expansion.service.ExpansionService;
import org.apache.beam.sdk.io.FileSystems;
import org.apache.beam.sdk.options.PipelineOptionsFactory;

/**
 * Runs Beam's services or a Flink process, on loopback alone, until standard input ends.
 *
 * <pre>
 * Launcher services EXPANSION_PORT [EXPANSION_OPTION...] -- [JOB_SERVER_OPTION...]
 * Launcher MAIN_CLASS [ARGUMENT...]
 * </pre>
 */
public class Launcher {
  public static void main(String[] args) throws Exception {
    keepServersOnLoopback();
    new Thread(Launcher::exitWithParent).start();
    List<String> rest = List.of(args).subList(1, args.length);
    try {
      if (args[0].equals("services")) {
        startServices(rest);
      } else {
        Class.forName(args[0]).getMethod("main", String[].class).invoke(null, (Object) array(rest));
      }
    } catch (Throwable failure) {
      failure.printStackTrace();
      System.exit(1);
    }
  }

  /**
   * Beam's gRPC servers take no login, run code and read files for whoever calls, and bind the wildcard address
   * whatever host they are given. So in this JVM the wildcard address is made 127.0.0.1.
   */
  private static void keepServersOnLoopback() throws ReflectiveOperationException {
    Object wildcard = opened(InetAddress.class.getDeclaredMethod("anyLocalAddress")).invoke(null);
    Object holder = opened(InetAddress.class.getDeclaredField("holder")).get(wildcard);
    opened(holder.getClass().getDeclaredField("address")).setInt(holder, 0x7f000001);
  }

  private static void startServices(List<String> arguments) throws IOException {
    int split = arguments.indexOf("--");
    FileSystems.setDefaultPipelineOptions(PipelineOptionsFactory.create());
    if (split + 1 < arguments.size()) {
      FlinkJobServerDriver.fromParams(array(arguments.subList(split + 1, arguments.size()))).start();
    }
    ExpansionService expansion = new ExpansionService(array(arguments.subList(1, split)));
    ExpansionServer.create(expansion, "127.0.0.1", Integer.parseInt(arguments.get(0)));
  }

  private static void exitWithParent() {
    try {
      System.in.transferTo(OutputStream.nullOutputStream());
    } catch (IOException closed) {
      // which means the same
    }
    System.exit(0);
  }

  private static <T extends AccessibleObject> T opened(T member) {
    member.setAccessible(true);
    return member;
  }

  private static String[] array(List<String> items) {
    return items.toArray(String[]::new);
  }
}
