import java.io.InputStream;
import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.lang.invoke.MethodType;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.StringJoiner;
import java.util.concurrent.locks.LockSupport;
import java.util.function.IntConsumer;
import java.util.function.LongUnaryOperator;

/** Planted answers for java.rs. Its arguments are a mode and the path of planted_jni.c's library. */
public class Planted {
    /** Enough calls for the optimizing compiler. */
    static final int HOT = 20_000;
    static volatile long sink;

    /** Unless the number is 0, makes a system call that carries it, and then calls `report` if it is below 100. */
    static native void mark(int number);

    /** Calls `calledBack` from a C function. */
    static native void callBack(int number);

    /** Prints the JVM's own view of the stack. */
    static void report(int number) {
        StringJoiner frames = new StringJoiner("\",\"", "[\"", "\"]");
        StackWalker.getInstance(StackWalker.Option.SHOW_HIDDEN_FRAMES).forEach(frame -> frames.add(
            frame.getClassName().replaceAll("/0x.*", "") + "." + frame.getMethodName() + " " + frame.getLineNumber()));
        System.err.println("{\"number\":" + number + ",\"stack\":" + frames + "}");
    }

    public static void main(String[] arguments) throws Throwable {
        System.load(arguments[1]);
        switch (arguments[0]) {
            case "calls" -> calls();
            case "churn" -> churn();
            case "split" -> descend(200, Planted::split);
            case "loops" -> loops();
            default -> waits();
        }
    }

    /** Marks 1000 until the test has seen that, and says so. */
    static void ready() throws Exception {
        while (System.in.available() == 0) {
            mark(1000);
            Thread.sleep(10);
        }
    }

    static void descend(int depth, Runnable bottom) {
        if (depth == 0) {
            bottom.run();
        } else {
            descend(depth - 1, bottom);
        }
    }

    static void größe(int number) {
        mark(number);
    }

    static void calledBack(int number) {
        größe(number);
    }

    static class Shop {
        void sell(int number) {
            größe(number);
        }
    }

    static class Outlet extends Shop {
        @Override
        void sell(int number) {}
    }

    static void serve(Shop shop, int number) {
        shop.sell(number);
    }

    /** It is compiled for a world with one kind of shop. */
    static void outlive(Shop shop, IntConsumer[] during, int number) {
        serve(shop, 0);
        during[number & 3].accept(number);
    }

    static void openOutlet(int number) {
        sink += new Outlet().hashCode();
        mark(number);
    }

    static void calls() throws Throwable {
        ready();
        Shop shop = new Shop();
        serve(shop, 1);
        callBack(2);
        IntConsumer[] during = {Planted::mark, Planted::größe, Planted::calledBack, Planted::openOutlet};
        for (int round = HOT; round >= 0; round--) {
            int last = (round - 1) >>> 31;
            serve(shop, 3 * last);
            callBack(4 * last);
            outlive(shop, new IntConsumer[] {during[round % 3]}, 0);
        }
        descend(200, () -> serve(shop, 5));
        for (int round = 0; round < 100; round++) {
            descend(200, () -> {});
        }
        descend(200, () -> serve(shop, 6));
        outlive(shop, during, 7);
        Thread thread = new Thread(() -> serve(shop, 8));
        thread.start();
        thread.join();
        MethodHandle handle =
            MethodHandles.lookup().findStatic(Planted.class, "größe", MethodType.methodType(void.class, int.class));
        handle.invokeExact(9);
        if (Runtime.version().feature() >= 21) {
            Runnable task = () -> {
                serve(shop, 10);
                Thread.yield();
                serve(shop, 11);
            };
            ((Thread) Thread.class.getMethod("startVirtualThread", Runnable.class).invoke(null, task)).join();
        }
    }

    /** Each copy of it has its own number in its name, and in its method's. */
    public static class Made0000 implements IntConsumer {
        @Override
        public void accept(int number) {
            made0000(number);
        }

        static void made0000(int number) {
            Marker.MARK.accept(number);
        }
    }

    public static class Marker {
        public static final IntConsumer MARK = Planted::mark;
    }

    static class Loader extends ClassLoader {
        IntConsumer make(String template, int number) throws Exception {
            byte[] bytes = template.replace("ade0000", "ade" + number).getBytes(StandardCharsets.ISO_8859_1);
            return (IntConsumer) defineClass(null, bytes, 0, bytes.length).getConstructor().newInstance();
        }
    }

    /** Runs each copy interpreted and compiled, and then has it unloaded, so that the next gets its memory. */
    static void churn() throws Exception {
        String template;
        try (InputStream file = Planted.class.getResourceAsStream("Planted$Made0000.class")) {
            template = new String(file.readAllBytes(), StandardCharsets.ISO_8859_1);
        }
        ready();
        for (int number = 2000; number < 2060; number++) {
            use(new Loader().make(template, number), number);
            System.gc();
        }
    }

    static void use(IntConsumer made, int number) {
        made.accept(number);
        for (int round = 0; round < 1000; round++) {
            made.accept(0);
        }
        made.accept(number);
    }

    static final LongUnaryOperator[] STEPS = {value -> value + 1, value -> value ^ 5, value -> value * 3};
    static final byte[] BYTES = new byte[600];
    static byte[] copy;

    /** Spends its time in short calls, dispatch stubs, an intrinsic, the allocator and a C function. */
    static long work(long value) {
        for (int step = 0; step < 30; step++) {
            value = STEPS[step % 3].applyAsLong(value);
        }
        copy = BYTES.clone();
        return value + System.nanoTime();
    }

    static int chance = 1;

    /** Ends by the clock, since the same code runs at different speeds under different callers. */
    static long spin(long value) {
        for (long end = System.nanoTime() + 20_000 + chance; System.nanoTime() < end; ) {
            value = work(value);
        }
        return value;
    }

    static void heavy() {
        sink = spin(spin(spin(sink)));
    }

    static void light() {
        sink = spin(sink);
    }

    static void turn() {
        // Turns of one length can fall into step with the samples.
        chance = chance * 75 % 65537;
        heavy();
        light();
    }

    static void split() {
        for (long round = 0; ; round++) {
            turn();
            if (round == 500) {
                System.out.println("warm");
            }
        }
    }

    static int turns = 500;

    static long count(long value) {
        for (int turn = 0; turn < turns; turn++) {
            value = value * value ^ turn;
        }
        return value;
    }

    static void innocent() {
        copy = new byte[1];
    }

    static void countAndAllocate() {
        sink = count(count(sink));
        innocent();
    }

    /** The first place on record after the inlined loops is in `innocent`, unless they have safepoints. */
    static void loops() {
        for (long round = 0; ; round++) {
            countAndAllocate();
            if (round == 4 * HOT) {
                System.out.println("warm");
            }
        }
    }

    static void longWait() throws Exception {
        Thread.sleep(15);
    }

    static void shortWait() {
        LockSupport.parkNanos(5_000_000);
    }

    /** The time that this thread has not spent on a CPU or waiting for one. */
    static long asleep() throws Exception {
        String[] times = Files.readString(Path.of("/proc/thread-self/schedstat")).split(" ");
        return System.nanoTime() - Long.parseLong(times[0]) - Long.parseLong(times[1]);
    }

    static void waits() throws Exception {
        // The first call loads classes.
        asleep();
        ready();
        double longer = 0, both = 0;
        for (int round = 0; round < 20; round++) {
            long start = asleep();
            longWait();
            longer += asleep() - start;
            shortWait();
            both += asleep() - start;
        }
        System.err.println("{\"share\":" + longer / both + "}");
    }
}
