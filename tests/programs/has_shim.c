// Says whether the shim is loaded, and exits with a status that verbsctl would not make up.
#include <stdio.h>
#include <string.h>

int main(void) {
  FILE* maps = fopen("/proc/self/maps", "r");
  char line[4096];
  int found = 0;
  while (fgets(line, sizeof line, maps) != NULL) found |= strstr(line, "libverbsd-shim") != NULL;
  puts(found ? "shim" : "no shim");
  return 7;
}
