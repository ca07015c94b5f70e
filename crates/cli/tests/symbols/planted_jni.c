/* The native methods of Planted.java. */
#include <jni.h>
#include <unistd.h>

__attribute__((noinline)) static void call_java(JNIEnv *env, jclass class, const char *method, jint number)
{
	(*env)->CallStaticVoidMethod(env, class, (*env)->GetStaticMethodID(env, class, method, "(I)V"), number);
}

JNIEXPORT void JNICALL Java_Planted_mark(JNIEnv *env, jclass class, jint number)
{
	if (number)
		getpgid(-number);
	if (number && number < 100)
		call_java(env, class, "report", number);
}

JNIEXPORT void JNICALL Java_Planted_callBack(JNIEnv *env, jclass class, jint number)
{
	call_java(env, class, "calledBack", number);
}
