// The shim is linked against this file under the name libdl.so.2, and never loads it. glibc 2.34
// moved these functions into libc under a new symbol version, which older ones would not find.
extern "C" {
void dladdr() {}
void dlclose() {}
void dlerror() {}
void dlopen() {}
void dlsym() {}
void dlvsym() {}
}
