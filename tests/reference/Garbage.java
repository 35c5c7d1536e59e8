import java.util.ArrayDeque;
import java.util.ArrayList;

/** Makes 200 MB of garbage a second, and keeps as many bytes a hundred times a second as its argument says. */
public class Garbage {
    static final ArrayList<byte[]> kept = new ArrayList<>();

    public static void main(String[] arguments) throws InterruptedException {
        var recent = new ArrayDeque<byte[]>();
        for (int tick = 0; tick < 1500; tick++) {
            for (int index = 0; index < 200; index++) recent.add(new byte[10_000]);
            while (recent.size() > 2000) recent.poll();
            if (!arguments[0].equals("0")) kept.add(new byte[Integer.parseInt(arguments[0])]);
            Thread.sleep(10);
        }
    }
}
