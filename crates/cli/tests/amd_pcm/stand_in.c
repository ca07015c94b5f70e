/*
 * A stand-in for AMDuProfPcm, with synthetic values. Like any C program, it never flushes its output.
 * Every 50 ms it does what the file $STAND_IN_MODE says: stream, once, stall, garbage or die.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void read_mode(char *mode, int size)
{
	const char *path = getenv("STAND_IN_MODE");
	FILE *file = path ? fopen(path, "r") : NULL;

	if (!file || !fgets(mode, size, file))
		strcpy(mode, path ? "stall" : "stream");
	if (file)
		fclose(file);
}

int main(int argc, char **argv)
{
	char mode[16];
	int sent = 0;

	fprintf(stderr, "pid %d with", getpid());
	for (int i = 1; i < argc; i++)
		fprintf(stderr, " [%s]", argv[i]);
	fprintf(stderr, " and no more\n");

	puts("AMDuProfPcm Report\n\nSample interval (ms):,50\n\nDF METRICS,,,,,,,\nSystem (Aggregated),,,,,,,");
	puts("Total Mem Bw (GB/s),Local DRAM Read Data Bytes(GB/s),Local DRAM Write Data Bytes(GB/s),"
	     "Remote DRAM Read Data Bytes (GB/s),Remote DRAM Write Data Bytes (GB/s),"
	     "Total Mem RdBw (GB/s),Total Mem WrBw (GB/s),\nProfiling started.");
	for (;; usleep(50000)) {
		read_mode(mode, sizeof mode);
		if (!strcmp(mode, "die"))
			return 3;
		if (!strcmp(mode, "garbage"))
			puts("99.00,\xff\xfe oops,");
		if (!strcmp(mode, "stream") || (!strcmp(mode, "once") && !sent++))
			puts("15.00,8.00,4.00,2.00,1.00,10.00,5.00,");
	}
}
