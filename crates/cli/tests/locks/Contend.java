// As contend.c, for Java.
import java.util.concurrent.*;
import java.util.concurrent.locks.*;

public class Contend {
    interface Step {
        void run() throws Exception;
    }

    static final Object monitor = new Object();
    static final ReentrantLock lock = new ReentrantLock();
    static final ReentrantReadWriteLock table = new ReentrantReadWriteLock();
    static boolean isStuck;
    static volatile long waitedNs;
    static Thread waiter;

    static void keep() throws Exception {
        waiter.start();
        String wchan = "";
        while (!wchan.contains("futex")) {
            Thread.sleep(1);
            Thread.State state = waiter.getState();
            if (state == Thread.State.BLOCKED || state == Thread.State.WAITING) {
                try (var file = new java.io.FileInputStream("/proc/" + task + "/wchan")) {
                    wchan = new String(file.readAllBytes());
                }
            }
        }
        if (isStuck) {
            System.out.println("ready");
            System.in.read();
        }
        Thread.sleep(4);
    }

    static volatile String task;

    static void hold_monitor() throws Exception { synchronized (monitor) { keep(); } }
    static void wait_monitor() { synchronized (monitor) {} }
    static void hold_lock() throws Exception { lock.lock(); keep(); lock.unlock(); }
    static void wait_lock() { lock.lock(); lock.unlock(); }
    static void hold_reader() throws Exception { table.writeLock().lock(); keep(); table.writeLock().unlock(); }
    static void wait_reader() { table.readLock().lock(); table.readLock().unlock(); }

    static Thread daemon(Step step) {
        Thread thread = new Thread(() -> {
            try {
                step.run();
            } catch (Exception error) {
                throw new RuntimeException(error);
            }
        });
        thread.setDaemon(true);
        return thread;
    }

    static void idle_on_object() throws Exception {
        Object signal = new Object();
        synchronized (signal) { signal.wait(); }
    }

    static void take(String[] words, String name, Step hold, Step wait, ExecutorService pool) throws Exception {
        if (isStuck && !words[1].contains(name)) return;
        waitedNs = 0;
        for (int round = 0; round < (isStuck ? 1 : 5); round++) {
            waiter = daemon(() -> {
                task = java.nio.file.Files.readSymbolicLink(java.nio.file.Path.of("/proc/thread-self")).toString();
                long start = System.nanoTime();
                wait.run();
                waitedNs += System.nanoTime() - start;
            });
            pool.submit(() -> {}).get();
            hold.run();
            waiter.join();
        }
        System.out.println("{\"table\":\"planted\",\"name\":\"" + name + "\",\"waited_ns\":" + waitedNs + "}");
    }

    public static void main(String[] words) throws Exception {
        isStuck = words.length > 1;
        ExecutorService pool = Executors.newFixedThreadPool(2);
        daemon(Contend::idle_on_object).start();
        daemon(new CountDownLatch(1)::await).start();
        daemon(new Semaphore(0)::acquire).start();
        take(words, "monitor", Contend::hold_monitor, Contend::wait_monitor, pool);
        take(words, "lock", Contend::hold_lock, Contend::wait_lock, pool);
        take(words, "reader", Contend::hold_reader, Contend::wait_reader, pool);
        pool.shutdown();
    }
}
