package dev.dlock;

import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Locale;

/** Loads the native library that the jar holds for this system. */
final class NativeLibrary {
    private static final String FILE = System.mapLibraryName("dlock_java");

    private NativeLibrary() {}

    static void load() {
        String platform = platform();
        String resource = "native/" + platform + "/" + FILE;
        try (InputStream library = NativeLibrary.class.getResourceAsStream(resource)) {
            if (library == null) {
                throw new UnsatisfiedLinkError("this dlock jar has no native library for " + platform);
            }
            extractAndLoad(library);
        } catch (IOException cause) {
            throw cannotLoad(cause);
        }
    }

    /** The system and the processor, as {@code uname} names them. */
    private static String platform() {
        String system = System.getProperty("os.name").toLowerCase(Locale.ROOT);
        return system + "-" + System.getProperty("os.arch").replace("amd64", "x86_64");
    }

    private static void extractAndLoad(InputStream library) throws IOException {
        // The directory is new and only its owner may enter it, so no other user can swap the file.
        Path directory = Files.createTempDirectory("dlock").toAbsolutePath();
        Path file = directory.resolve(FILE);
        try {
            Files.copy(library, file);
            System.load(file.toString());
        } catch (UnsatisfiedLinkError cause) {
            throw cannotLoad(cause);
        } finally {
            Files.deleteIfExists(file);
            Files.delete(directory);
        }
    }

    private static UnsatisfiedLinkError cannotLoad(Throwable cause) {
        var error = new UnsatisfiedLinkError("cannot load dlock's native library, which needs glibc,"
                + " and a java.io.tmpdir that is writable and not mounted noexec: " + cause);
        error.initCause(cause);
        return error;
    }
}
